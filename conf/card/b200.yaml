hardware: NVIDIA B200
architecture: sm_100
