"""The size of the benchmark: COCO with bottom-up features, as the peers are usually run."""

IMAGES, CAPTIONS, REGIONS, FEATURE = 10, 5, 36, 2048
WORDS, MAX_WORDS, SHORTEST, LONGEST, PREDICATES = 9488, 16, 8, 13, 50
