/* The library's data. The loader finds the manifest by its section, without running any code. */

    .section .tenjit.manifest, "a", %progbits
    .globl tenjit_manifest
    .type tenjit_manifest, %object
tenjit_manifest:
    .incbin "manifest.json"
    .byte 0
    .size tenjit_manifest, . - tenjit_manifest

    .section .tenjit.weights, "a", %progbits
    .balign 64
    .globl tenjit_weights
    .hidden tenjit_weights
tenjit_weights:
    .incbin "weights.bin"
    .byte 0 /* The linker would drop an empty section. */

    .section .note.GNU-stack, "", %progbits
