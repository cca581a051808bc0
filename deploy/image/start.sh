# The entrypoint: copies the precompiled kernels into an empty cache, then runs `dragoman`.
#
# Each kernel is keyed by CPU model, so on a different CPU the server ignores these and compiles
# its own. They are copied so that it can add those to the same directory.
set -eu

if [ -d /opt/dragoman/kernels ] && [ ! -e "$DRAGOMAN_CACHE/kernels" ] \
    && mkdir -p "$DRAGOMAN_CACHE" 2>/dev/null && [ -w "$DRAGOMAN_CACHE" ]; then
    # The rename is atomic, so that no container sees a partial copy.
    staging_directory=$(mktemp -d -p "$DRAGOMAN_CACHE")
    { cp -R /opt/dragoman/kernels/. "$staging_directory" \
        && mv -T "$staging_directory" "$DRAGOMAN_CACHE/kernels"; } \
        || rm -r "$staging_directory"
fi
exec dragoman "$@"
