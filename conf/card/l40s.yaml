hardware: NVIDIA L40S
architecture: sm_89
