"""What an input is: a file, an array, a column, planes, a clip, and its ROIs. No codec is here."""
