#!/bin/sh
# The CPU image without Docker and without a registry. Needs root, and Debian's buildah and
# debootstrap. From the repository's root:
#   deploy/buildah.sh build
#   deploy/buildah.sh run demo        or any other command of `node`
set -eu

base=localhost/swarm-node-base:bookworm
image=localhost/swarm-node:cpu
export BUILDAH_ISOLATION=chroot

fail() {
    echo "error: $1" >&2
    exit 1
}

# In place of python:3.11-slim-bookworm, which lives in a registry.
make_base() (
    root="$(mktemp --directory)"
    container="$(buildah from scratch)"
    trap 'rm -rf --one-file-system "$root"; buildah rm "$container" >/dev/null' EXIT
    chmod 755 "$root"
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
        bookworm "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    rm -f "$root"/var/cache/apt/archives/*.deb
    buildah add --quiet "$container" "$root" /
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet "$container" "$base"
)

containers() {
    buildah containers --quiet --filter ancestor="$base"
}

build() {
    buildah inspect --type image "$base" >/dev/null 2>&1 || make_base
    set -- --build-arg BASE="$base" --build-arg FLAVOUR=cpu
    # pip in the build gets the caller's index, wheels and certificates.
    for name in PIP_INDEX_URL PIP_FIND_LINKS PIP_CERT TORCH_CPU_INDEX; do
        value="$(printenv "$name")" || continue
        if [ -e "$value" ]; then
            set -- "$@" --volume "$(realpath "$value"):/run/$name:ro"
            value="/run/$name"
        fi
        set -- "$@" --build-arg "$name=$value"
    done
    # An interrupted buildah leaves its containers behind, even with --force-rm.
    earlier="$(containers)"
    trap 'containers | grep -vxF "$earlier" | xargs -r buildah rm >/dev/null; exit 130' HUP INT TERM
    # Only Docker's format keeps a health check.
    buildah build --format docker --layers --force-rm --pull-never --file deploy/Dockerfile \
        --tag "$image" "$@" .
}

run() {
    container="$(buildah from --pull-never "$image")"
    trap 'buildah rm "$container" >/dev/null' EXIT
    trap 'exit 130' HUP INT TERM
    # buildah ignores the image's entrypoint.
    buildah run "$container" -- tini -s -- /opt/image/entrypoint.sh "$@"
}

[ "$(id -u)" = 0 ] || fail "debootstrap needs root; run this with sudo"
for tool in buildah debootstrap; do
    command -v "$tool" >/dev/null || fail "$tool is missing; apt-get install buildah debootstrap"
done
case "${1:-}" in
build | run) "$@" ;;
*) fail "usage: $0 build, or $0 run COMMAND" ;;
esac
