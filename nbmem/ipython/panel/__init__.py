"""The sidebar. `controller` decides when things run; `view`, `lists`, `outcomes` and `parts` are its widgets.

A click can reach the kernel long after it was made, when the panel already shows something else. So a button
belongs to one job for life, and is replaced when what it would do changes. The old button is retired: it is
off the screen, but a click on it is still carried out or answered. Old buttons are closed once the kernel has
been idle for a while.
"""
