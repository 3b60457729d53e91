# Publishes a tag such as v1.2.3, if it is on main and names the package's version.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  guard:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: The tag is the version
        run: |
          if ! grep -qxF "__version__ = \"${GITHUB_REF_NAME#v}\"" ops/__init__.py; then
            echo "::error::$GITHUB_REF_NAME is not $(grep ^__version__ ops/__init__.py)"
            exit 1
          fi
      - name: The tag is on main
        run: git merge-base --is-ancestor HEAD origin/main

  wheels:
    needs: guard
    uses: ./.github/workflows/wheels.yml

  publish:
    needs: wheels
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # for trusted publishing
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
