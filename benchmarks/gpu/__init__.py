"""The tests on CUDA and a time for every public function, in one command of at most 8 minutes."""
