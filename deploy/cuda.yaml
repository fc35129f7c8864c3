# MiniCPM-o 4.5 on one H100, H800 or B200. docs/operations.md lists every key.
# The API key belongs in OMNI_DUPLEX_API_KEY.
version: 1
model: openbmb/MiniCPM-o-4_5
platform: cuda
dtype: bfloat16
graphs: true
