hardware: NVIDIA H200
architecture: sm_90
