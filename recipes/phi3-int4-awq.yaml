# Phi-3 mini for onnxruntime-genai on DirectML.
source: microsoft/Phi-3-mini-4k-instruct

targets:
  int4-awq: {format: onnx, type: int4, method: awq, group_size: 128, symmetric: false, provider: dml}
