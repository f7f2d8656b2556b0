//! Dockerfiles, and the words in them.

use std::collections::BTreeMap;

use thawbox_test_support::{Input, reached};

use crate::Recipe;
use crate::recipe::{Action, Copy, Origin, Sources};
use crate::word::{Word, split};

const DIRECTIVES: [&str; 4] = ["", "", "# escape=`\n", "# syntax=docker/dockerfile:1\n"];
const INSTRUCTIONS: [&str; 24] = [
    "FROM a AS b",
    "from b",
    "FROM --platform=$BUILDPLATFORM c:${V:-1} as C",
    "ARG V=1 W",
    "ENV A=\"b c\" D=$V",
    "ENV A b",
    "WORKDIR /a",
    "USER 1:2",
    "RUN a",
    "RUN [\"a\"]",
    "RUN <<EOF\n#!/bin/a\nEOF",
    "RUN cat <<-'A' >b <<B\n\t$V\n\tA\nB",
    "RUN --mount=from=b,target=/a --network=none a",
    "RUN --mount=type=secret,id=a a",
    "COPY --from=b --chmod=u+x a /b",
    "COPY --from=0 a b",
    "COPY --from=image [\"a\", \"b\"]",
    "COPY <<EOF /a\n${V}\nEOF",
    "ADD --checksum=sha256:0 https://a.example/b /c",
    "SHELL [\"a\"]",
    "CMD a \\\n# b\n\n c",
    "EXPOSE 1",
    "# a",
    "",
];
/// What has a meaning inside a word, and a few letters.
pub const SYNTAX: [&str; 28] = [
    "a", "V", "é", " ", "\t", "$", "$V", "${V", "${NO", "${", "}", "}", ":-", ":+", ":?", "#", "%", "/", "*",
    "[", "]", "'", "\"", "\\", "`", "=", "<<", "--",
];

/// Reads a Dockerfile, as it is and as other systems save it.
pub fn dockerfile(data: &[u8]) {
    let mut input = Input::new(data);
    let mut lines = vec![format!("{}FROM a", input.pick(&DIRECTIVES))];
    lines.extend(input.several(10, |input| {
        let mut line = input.pick(&INSTRUCTIONS).to_owned();
        if input.one_in(4) {
            line.insert_str(input.below(line.len() as u64 + 1) as usize, &input.text(6, &SYNTAX));
        }
        line
    }));
    let text = lines.join("\n") + "\n";
    let target = input.pick(&[None, None, None, Some("b")]);
    let arguments = BTreeMap::from_iter(input.one_in(2).then(|| ("V".into(), input.text(4, &SYNTAX))));
    let read = |file: &[u8]| {
        let recipe = Recipe::from_dockerfile(file, &arguments, target).map_err(|error| error.to_string())?;
        check(&recipe);
        Ok::<_, String>(format!("{recipe:?}"))
    };

    let plain = read(text.as_bytes());
    if let Err(message) = &plain {
        let line = message.strip_prefix("line ").and_then(|rest| rest.split_once(':')?.0.parse().ok());
        let is_located = line.is_some_and(|line: usize| (1..=text.lines().count()).contains(&line));
        assert!(is_located || message.starts_with("the Dockerfile has no stage"), "{message}");
        reached("refused Dockerfile");
    }
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [windows.as_bytes(), &utf16, text.replace('\n', "\r").as_bytes()] {
        assert_eq!(read(saved), plain, "{text}");
    }

    let mut damaged = text.into_bytes();
    input.damage(&mut damaged);
    if read(&damaged).is_ok() {
        reached("damaged Dockerfile that is read");
    }
}

/// Each stage needs only earlier ones, so that a build can run them in order.
fn check(recipe: &Recipe) {
    for (index, stage) in recipe.stages.iter().enumerate() {
        assert!(stage.inputs().iter().all(|input| *input < index), "{recipe:?}");
        if matches!(stage.from, Origin::Stage(_)) {
            reached("stage on a stage");
        }
        for step in &stage.steps {
            if matches!(step.action, Action::Copy(Copy { sources: Sources::Inline(_), .. })) {
                reached("heredoc file");
            }
        }
    }
    assert!(!recipe.bases().is_empty(), "{recipe:?}");
}

/// Expands any word, and any text that has been quoted in each way.
pub fn words(data: &[u8]) {
    let mut input = Input::new(data);
    let escape = input.pick(&['\\', '`']);
    let value = input.text(12, &SYNTAX);
    let lookup = |name: &str| (name == "V").then(|| value.clone());
    let expand = |word: &str| Word::parse(word, escape)?.expand(&lookup);
    let text = input.text(24, &SYNTAX);
    if expand(&text).is_ok() && text.contains("${V") {
        reached("expanded word");
    }

    let escaped = |needs_escape: &dyn Fn(char) -> bool| {
        String::from_iter(
            text.chars().flat_map(|next| needs_escape(next).then_some(escape).into_iter().chain([next])),
        )
    };
    let in_single_quotes = format!("'{}'", text.replace('\'', r#"'"'"'"#));
    let in_double_quotes = format!("\"{}\"", escaped(&|next| ['$', '"', escape].contains(&next)));
    for quoted in [in_single_quotes, in_double_quotes, escaped(&|_| true)] {
        assert_eq!(expand(&quoted).as_ref(), Ok(&text), "{quoted}");
        assert!(split(&quoted, escape).len() <= 1, "{quoted}");
    }
    assert_eq!(expand("${V}"), Ok(value.clone()), "a value has been expanded in turn");
}

#[test]
fn seeded() {
    let states =
        ["refused Dockerfile", "damaged Dockerfile that is read", "stage on a stage", "heredoc file"];
    thawbox_test_support::check_seeds(dockerfile, 3_000, &states);
    thawbox_test_support::check_seeds(words, 10_000, &["expanded word"]);
}
