#!/bin/sh
# What the running image needs of Debian, and its user.
#   system.sh cuda|cuda12|cpu
set -eu

export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install --yes --no-install-recommends ca-certificates tini
if [ "$1" != cpu ]; then
    # Triton compiles a launcher for each kernel as it runs.
    apt-get install --yes --no-install-recommends gcc libc6-dev
fi
rm -rf /var/lib/apt/lists/*

# 1000 is the first user on most hosts, so that user's hotkey file is readable when mounted.
useradd --uid 1000 --user-group --home-dir /state --no-create-home swarm
# Root without capabilities must be able to enter it, to be told about --user.
install --directory --owner swarm --group swarm --mode 711 /state

# First on the PATH, so that `docker exec CONTAINER node …` leaves no files of root's in the home.
install --directory /opt/image/bin
ln --symbolic ../as-user.sh /opt/image/bin/node
ln --symbolic ../as-user.sh /opt/image/bin/swarm-node
