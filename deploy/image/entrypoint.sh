#!/bin/sh
# With no arguments, or only flags, this is `node run`; otherwise any command of `node`.
set -eu

if [ -z "${SWARM_HOTKEY:-}${SWARM_HOTKEY_FILE:-}" ] && [ -e /run/secrets/hotkey ]; then
    export SWARM_HOTKEY_FILE=/run/secrets/hotkey
fi
if [ -z "${HF_TOKEN:-}" ] && [ -e /run/secrets/hf_token ]; then
    export HF_TOKEN_PATH=/run/secrets/hf_token
fi

# A variable would win over the role in a config file.
case "${SWARM_CONFIG:+--config} $*" in
*--config*) ;;
*) [ -e .env ] || export SWARM_ROLE="${SWARM_ROLE:-miner}" ;;
esac

case "${1:---}" in
-h | --help | --version) ;;
-*) set -- run "$@" ;;
esac
exec swarm-node "$@"
