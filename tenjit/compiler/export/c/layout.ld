/* The weights come last, in read-only pages of their own. Anywhere else, a few gigabytes of them
 * would put the code out of reach of its data. */
SECTIONS {
    . += CONSTANT(MAXPAGESIZE);
    .tenjit.weights : { *(.tenjit.weights) }
} INSERT AFTER .bss;
