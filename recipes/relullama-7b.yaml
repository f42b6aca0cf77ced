# ReluLLaMA 7B for PowerInfer.
source: SparseLLM/ReluLLaMA-7B

targets:
  # The build trains the predictors. To use the published ones, add
  # predictors: PowerInfer/ReluLLaMA-7B-Predictor
  f16: {format: powerinfer, type: f16}
  q4_0: {format: powerinfer, type: Q4_0}
