# A small chat model as GGUF, ONNX and OpenVINO. It needs no token, no data set and no GPU.
source: HuggingFaceTB/SmolLM2-135M-Instruct

# Half the usual amount of the built-in calibration text keeps a first build short.
calibration: {samples: 32}

targets:
  q4_0: {format: gguf, type: Q4_0}
  int4-awq: {format: onnx, type: int4, method: awq, symmetric: false}
  mixed: {format: openvino, type: int4, ratio: 0.8}
