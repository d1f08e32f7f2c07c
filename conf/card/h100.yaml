hardware: NVIDIA H100
architecture: sm_90
