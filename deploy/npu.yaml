# MiniCPM-o 4.5 on one Ascend device, which is half of an A3 card; choose it with
# ASCEND_RT_VISIBLE_DEVICES. Checked against the vendor's schemas, not run on a card.
# docs/operations.md lists every key. The API key belongs in OMNI_DUPLEX_API_KEY.
version: 1
model: openbmb/MiniCPM-o-4_5
platform: npu
dtype: bfloat16
graphs: false # turn on once the A3 lane has passed on your card
max_sessions: 8 # a cautious start: raise it to what `omni-duplex bench duplex --search` finds
