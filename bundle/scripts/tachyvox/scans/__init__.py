"""From a case's files to normalized voxels, for every task on images. A picture is a volume of one slice."""
