//! What a step's command writes.

use thawbox_test_support::{Input, reached};

use crate::log::Lines;

/// No line shows a secret, wherever the output is cut and however long its lines are.
pub fn masked_output(data: &[u8]) {
    let mut input = Input::new(data);
    let secrets = input.several(3, |input| format!("s{}", input.text(6, &["s", "t", "u", "é"])));
    let padding = ".".repeat(8180);
    let mut words = vec!["s", "t", "u", " ", "\n", "\r\n", &padding];
    words.extend(secrets.iter().map(String::as_str));
    let text = input.text(24, &words);

    let mut lines = Lines::new(secrets.iter().map(String::as_bytes));
    let mut shown = Vec::new();
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let (piece, later) = rest.split_at(rest.len().min(input.pick(&[usize::MAX, 8179, 1, 2, 5])));
        shown.extend(lines.push(0, piece));
        rest = later;
    }
    shown.extend(lines.finish());
    let whole = shown.concat();
    assert_eq!(whole.matches('.').count(), text.matches('.').count(), "output is lost");
    assert!(shown.iter().all(|line| secrets.iter().all(|secret| !line.contains(secret))), "{secrets:?}");
    if shown.len() > text.lines().count() && whole.contains('*') {
        reached("long line with a secret");
    }
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(masked_output, 1_000, &["long line with a secret"]);
}
