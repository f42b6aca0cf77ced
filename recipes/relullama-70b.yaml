# ReluLLaMA 70B for PowerInfer.
source: SparseLLM/ReluLLaMA-70B

targets:
  # The build trains the predictors. To use the published ones, add
  # predictors: PowerInfer/ReluLLaMA-70B-Predictor
  q4_0: {format: powerinfer, type: Q4_0}
