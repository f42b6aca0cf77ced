# GLM-4 9B as GGUF, ONNX and OpenVINO.
source: zai-org/GLM-4-9B-0414

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
