//! The rules of a `.dockerignore`.

use std::path::PathBuf;

use thawbox_copy::Choice;
use thawbox_test_support::{Input, reached};

use crate::ignore::IgnoreRules;

const PARTS: [&str; 14] =
    ["a", "b", "/", "/", "*", "**", "**/", "**/*/", "?", "[ab]", "[", "../", "./", "\\"];

/// A folder that is skipped is never read, so no rule may keep anything in it.
pub fn ignore_rules(data: &[u8]) {
    let mut input = Input::new(data);
    let lines = input.several(4, |input| {
        let length = input.pick(&[3, 3, 6, 80]);
        input.pick(&["", "", "!", "#"]).to_owned() + &input.text(length, &PARTS)
    });
    let Ok(rules) = IgnoreRules::parse(&lines.join("\n")) else { return reached("refused ignore rule") };
    let mut path = PathBuf::new();
    let mut above = Choice::Take;
    for name in input.several(40, |input| input.pick(&["a", "b", "ab", "é"])) {
        path.push(name);
        let as_file = rules.choose(&path, false);
        let as_folder = rules.choose(&path, true);
        assert!(as_file != Choice::LookInside && (as_file == Choice::Take) == (as_folder == Choice::Take));
        assert!(
            above != Choice::Skip || as_file == Choice::Skip,
            "{lines:?} keep {path:?} in a skipped folder"
        );
        if above == Choice::LookInside && as_file == Choice::Take {
            reached("exception in an ignored folder");
        }
        above = as_folder;
    }
}

#[test]
fn seeded() {
    let states = ["refused ignore rule", "exception in an ignored folder"];
    thawbox_test_support::check_seeds(ignore_rules, 10_000, &states);
}
