# Every push is tested and built. A tag also publishes, which takes the secret HF_TOKEN and the
# variable HF_OWNER. See docs/publishing.md.
name: CI

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.ref_type != 'tag' }}

env:
  # Names of files in recipes/.
  RECIPES: '["smollm2-135m"]'
  # For `make install`: runners have no GPU.
  torch: cpu
  # pip's cache hands the compiled llama.cpp to runners with other CPUs, so it is built for AVX2,
  # which they all have. pip ignores these flags when it looks a wheel up: if you change them,
  # rename the folder, which starts a new cache.
  CMAKE_ARGS: -DGGML_NATIVE=OFF
  PIP_CACHE_DIR: /home/runner/.cache/pip-avx2

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    outputs:
      recipes: ${{ env.RECIPES }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11", cache: pip}
      - run: make install
      - run: make lint
      # A plain clone lacks the published tokenizers, and with CI set their tests would fail.
      - run: make test CI=

  # Both ends of the versions that pyproject.toml allows, on every system.
  platforms:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        end:
          - {python: "3.11", versions: lowest-direct}
          - {python: "3.14", versions: highest}
    defaults:
      run: {shell: bash}
    env:
      PIP_CACHE_DIR: ${{ github.workspace }}/.pip
      UV_RESOLUTION: ${{ matrix.end.versions }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "${{ matrix.end.python }}"}
      - run: python -m pip install uv
      - run: uv pip install --system --torch-backend cpu --editable '.[test]'
      - run: CI='' OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 pytest -n auto --dist worksteal
      - run: >-
          quantkiln build HuggingFaceTB/SmolLM2-135M-Instruct
          --to gguf:Q4_0 --to onnx --to openvino:100MB --set calibration.samples=8

  build:
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        recipe: ${{ fromJSON(needs.test.outputs.recipes) }}
    env:
      recipe: ${{ matrix.recipe }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11", cache: pip}
      - name: Cache the downloads
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ matrix.recipe }}-${{ hashFiles(format('recipes/{0}.yaml', matrix.recipe)) }}
          restore-keys: models-${{ matrix.recipe }}-
      # The first manifest that passed since the recipe last changed, so that small losses add up.
      - name: Cache the baseline
        id: baseline
        uses: actions/cache@v4
        with:
          path: artifacts/${{ matrix.recipe }}/manifest.json
          key: baseline-${{ matrix.recipe }}-${{ hashFiles(format('recipes/{0}.yaml', matrix.recipe), 'pipelines/validation/texts/*.txt') }}
      - run: make install
      - run: make build summary="$GITHUB_STEP_SUMMARY"
        env:
          baseline: ${{ steps.baseline.outputs.cache-hit == 'true' && format('artifacts/{0}/manifest.json', matrix.recipe) || '' }}
          # For gated sources only.
          HF_TOKEN: ${{ secrets.HF_READ_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.recipe }}
          path: artifacts/${{ matrix.recipe }}
          compression-level: 0
          retention-days: 7

  publish:
    if: github.ref_type == 'tag'
    needs: [test, build]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        recipe: ${{ fromJSON(needs.test.outputs.recipes) }}
    env:
      recipe: ${{ matrix.recipe }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11", cache: pip}
      - uses: actions/download-artifact@v5
        with:
          name: ${{ matrix.recipe }}
          path: artifacts/${{ matrix.recipe }}
      - run: make install
      - run: make publish
        env:
          repo: ${{ vars.HF_OWNER }}/{model}-{format}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
