source: SparseLLM/ReluLLaMA-70B
# To write its own text the model is read from disk for every token. Without a GPU, name a text:
# calibration: {text: corpus.txt}
targets:
  # Predictors are trained. For the published ones, add predictors: PowerInfer/ReluLLaMA-70B-Predictor
  q4_0: {format: powerinfer, type: Q4_0}
