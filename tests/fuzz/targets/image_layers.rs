//! Fuzzes the import of an image's layers.
#![cfg_attr(fuzzing, no_main)]

thawbox_fuzz::target!(thawbox_fuzz::image_layers);
