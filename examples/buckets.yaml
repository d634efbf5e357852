# resolution: {frames: [chance to keep a sample here, batch size for one GPU]}
64x36:
  1: [1.0, 32]
  4: [1.0, 16]
  8: [1.0, 8]
128x72:
  1: [0.5, 16]
  4: [0.3, 4]
  8: [[0.3, 0.5], 2]
