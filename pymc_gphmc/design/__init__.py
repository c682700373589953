"""Where to call next, and when to stop. Nothing here makes a call."""
