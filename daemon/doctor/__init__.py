"""`gpuloom doctor`. Whatever may block, be it a driver, a disk or a name look-up, runs in a child."""
