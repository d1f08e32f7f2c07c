hardware: NVIDIA A100
architecture: sm_80
