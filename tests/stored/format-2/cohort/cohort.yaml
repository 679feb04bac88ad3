slides: slides.csv
classes:
  other: [0]
  cancer: [2]
  normal: [1]
ignore: [9]
