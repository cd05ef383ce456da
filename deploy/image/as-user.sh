#!/bin/sh
# The image's `node` and `swarm-node`. Started as root, they run the program as UID 1000.
# RunPod mounts its volume for root alone, and so does Docker with a folder that it has to create.
set -eu

program="/opt/swarm-node/bin/${0##*/}"
PATH="${PATH#/opt/image/bin:}"
[ "$(id -u)" = 0 ] || exec "$program" "$@"

as_user="setpriv --reuid 1000 --regid 1000 --clear-groups"
if ! $as_user true 2>/dev/null; then
    echo "error: this container may not change its user; start it with --user 1000:1000" >&2
    exit 1
fi

# Only the folder itself, and only root's: a folder of another user's stays theirs.
hand_over() {
    if $as_user test -w "$1" || [ "$(stat --format %u "$1")" != 0 ]; then return 0; fi
    chown --no-dereference 1000:1000 "$1" 2>/dev/null
}

for folder in "$HOME" ${RUNPOD_POD_ID:+/workspace}; do
    # A network volume may refuse to change hands, and then only root can write to it.
    [ ! -d "$folder" ] || hand_over "$folder" || as_user=
done
case "${SWARM_HOME:-}" in
/*)
    $as_user mkdir -p "$SWARM_HOME" 2>/dev/null || mkdir -p "$SWARM_HOME"
    hand_over "$SWARM_HOME" || as_user=
    ;;
esac
exec $as_user "$program" "$@"
