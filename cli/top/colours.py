"""Names the colours of `top`."""

GREEN, RED, PURPLE, YELLOW, GREY, BLUE = "#6cc070", "#f2655c", "#c38bf0", "#e8c24f", "#77808c", "#62b0e8"
TEAL, ORANGE, PINK, DARK = "#3fbfb0", "#f09a3e", "#f08fc0", "#4a515b"
TITLE_BAR = "on #2b3440"
KEY = "bold #5fd7e0"
