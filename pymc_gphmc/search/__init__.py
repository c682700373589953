"""Where to call next in order to find the posterior's modes. Nothing here makes a call."""
