source: SparseLLM/ReluLLaMA-70B
targets:
  # Predictors are trained. For the published ones, add predictors: PowerInfer/ReluLLaMA-70B-Predictor
  q4_0: {format: powerinfer, type: Q4_0}
