"""Names the colours of `top`."""

import os

GREEN, RED, PURPLE, YELLOW, GREY, BLUE = "#6cc070", "#f2655c", "#c38bf0", "#e8c24f", "#77808c", "#62b0e8"
TEAL, ORANGE, PINK, DARK = "#3fbfb0", "#f09a3e", "#f08fc0", "#4a515b"
if "NO_COLOR" in os.environ:  # Textual then turns colours into greys, in which an alarm would be dimmer than the rest
    RED = YELLOW = "#ffffff"
TITLE_BAR = "on #2b3440"
KEY = "bold #5fd7e0"
