# For pictures with no "up": microscopy, aerial images, flat parts.
vflip: 0.5
rotate90: 0.5
