"""What is measured of rollouts, and how it is shown in a terminal."""
