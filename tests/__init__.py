import gc

# At the default of 700 objects, importing the libraries sets off thousands of collections, in each rank too.
gc.set_threshold(100_000)
