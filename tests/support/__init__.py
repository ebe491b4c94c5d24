"""What the tests share: front ends, oracles, emulators and child processes."""
