"""Turns a case's files into normalized voxels, for every task on images. A picture is a volume of one slice."""
