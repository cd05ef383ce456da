name: Image

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        flavour: [cpu, cuda, cuda12]
    env:
      FLAVOUR: ${{ matrix.flavour }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Make room for the CUDA libraries
        if: matrix.flavour != 'cpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc

      - name: Build
        run: docker build -f deploy/Dockerfile -t swarm-node --build-arg FLAVOUR .

      - name: Refuse to start with no run
        run: |
          if docker run --rm --network none swarm-node 2>refusal.txt; then exit 1; fi
          grep "no run is named" refusal.txt

      - name: Run the demo
        run: docker run --rm --network none --shm-size 64m swarm-node demo --rounds 3 --miners 2

      - name: Push
        if: github.ref_type == 'tag'
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          version="${GITHUB_REF_NAME#v}"
          test "$(docker run --rm swarm-node --version)" = "swarm-node $version"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          for tag in "$version-$FLAVOUR" "$FLAVOUR"; do
            docker tag swarm-node "ghcr.io/${GITHUB_REPOSITORY,,}:$tag"
            docker push "ghcr.io/${GITHUB_REPOSITORY,,}:$tag"
          done
