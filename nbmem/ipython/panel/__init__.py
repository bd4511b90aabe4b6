"""The sidebar. `controller` decides when things run; `view`, `lists` and `parts` are its widgets."""
