# Every push is tested and built. A tag also publishes, which needs the secret HF_TOKEN and the
# variable HF_OWNER. See docs/publishing.md.
name: CI

on:
  push:
  # These runs try new releases of the dependencies, and keep GitHub from dropping idle caches.
  schedule:
    - cron: "17 3 * * 1,4"
  workflow_dispatch:
    inputs:
      reset_baseline:
        description: Accept this build as the new baseline
        type: boolean

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.ref_type != 'tag' }}

env:
  # These are the names of files in recipes/.
  RECIPES: '["smollm2-135m"]'
  # `make install` reads this. The runners have no GPU.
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

  # This tests the oldest and the newest versions that pyproject.toml allows, on every system.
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
      - name: Restore Quantkiln's cache
        uses: actions/cache/restore@v4
        with:
          path: ~/.cache/quantkiln
          key: work/${{ matrix.recipe }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: work/${{ matrix.recipe }}/
      - run: make install
      # Scores compare only on the same tokens, so each validation text has a baseline of its own.
      - name: Name the baseline
        id: text
        shell: bash
        run: |
          tokens=$(.venv/bin/quantkiln plan "$recipe" --json | jq -r .validation.ids_sha256)
          echo "key=baseline/$recipe/$tokens/" >> "$GITHUB_OUTPUT"
        env:
          HF_TOKEN: ${{ secrets.HF_READ_TOKEN }}
      - name: Restore the baseline
        id: baseline
        if: ${{ !inputs.reset_baseline }}
        uses: actions/cache/restore@v4
        with:
          path: baseline.json
          key: ${{ steps.text.outputs.key }}${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ${{ steps.text.outputs.key }}
      - run: make build summary="$GITHUB_STEP_SUMMARY"
        env:
          baseline: ${{ steps.baseline.outputs.cache-matched-key && 'baseline.json' || '' }}
          # Only gated sources need this.
          HF_TOKEN: ${{ secrets.HF_READ_TOKEN }}
      # The baseline must not move, or many small losses would pass one by one. A target that is
      # marked as failed keeps its earlier baseline, and a new target starts with its own scores.
      - name: Add new targets to the baseline
        run: >-
          jq '.targets[] |= if .baseline_kld != null then .passed = false else . end'
          "artifacts/$recipe/manifest.json" > baseline.json
      - name: Save the baseline
        uses: actions/cache/save@v4
        with:
          path: baseline.json
          key: ${{ steps.text.outputs.key }}${{ github.run_id }}-${{ github.run_attempt }}
      # The cache is saved after a failure too, so that the next run resumes. Other branches only
      # read it, because their copies would push the baseline out of GitHub's quota.
      - name: Prune Quantkiln's cache
        id: prune
        if: ${{ always() && github.ref_name == github.event.repository.default_branch }}
        run: .venv/bin/quantkiln cache --prune --keep 2GB
      - name: Save Quantkiln's cache
        if: ${{ always() && steps.prune.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: ~/.cache/quantkiln
          key: work/${{ matrix.recipe }}/${{ github.run_id }}-${{ github.run_attempt }}
      - name: Upload the tracebacks
        if: ${{ failure() }}
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.recipe }}-logs
          path: /tmp/quantkiln-*.log
          if-no-files-found: ignore
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.recipe }}
          path: artifacts/${{ matrix.recipe }}
          compression-level: 0
          retention-days: 7

  publish:
    if: github.ref_type == 'tag'
    needs: [test, platforms, build]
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
