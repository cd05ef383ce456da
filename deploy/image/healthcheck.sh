#!/bin/sh
# Asks the node's /healthz, past any proxy that the environment names.
exec python3 -I -S -c '
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=8)
try:
    connection.request("GET", "/healthz")
    response = connection.getresponse()
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"the node does not answer: {error}")
print(response.read(500).decode(errors="replace"))
sys.exit(response.status != 200)
' "$SWARM_HTTP_PORT"
