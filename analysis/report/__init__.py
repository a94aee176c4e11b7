"""`normstack report`: from the folders of runs to one page, with its figures and tables."""
