# ChatGLM3 for OpenVINO, compressed by NNCF: about 4 GB.
source: THUDM/chatglm3-6b

targets:
  int4: {format: openvino, type: int4, method: nncf, symmetric: true, ratio: 0.8, group_size: 128}
