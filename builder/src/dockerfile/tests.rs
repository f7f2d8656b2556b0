use super::*;

fn parse(text: impl AsRef<[u8]>) -> Result<Recipe, String> {
    let arguments = [("BASE".to_owned(), "given".to_owned())].into();
    Recipe::from_dockerfile(text.as_ref(), &arguments, None).map_err(|error| error.to_string())
}

fn commands(recipe: &Recipe) -> Vec<&CommandLine> {
    let actions = recipe.stages.iter().flat_map(|stage| &stage.steps).map(|step| &step.action);
    actions
        .filter_map(|action| if let Action::Run(run) = action { Some(&run.command) } else { None })
        .collect()
}

const SAMPLE: &str = "# syntax=docker/dockerfile:1\nfrom a\n\nrun one \\ \n  # a comment\n\n  two\nRUN [\"é\"]\n\
                      RUN <<-EOF\n\t#!/bin/sh\n\tEOF\nRUN cat <<A >a && cat << 'B' >b\n# 1\nA\n$2\nB\nRUN echo $((1 << 2))";

#[test]
fn lines_are_joined_and_heredocs_kept() {
    let expected = [
        CommandLine::Shell("one   two".into()),
        CommandLine::Exec(vec!["é".into()]),
        CommandLine::Script("#!/bin/sh\n".into()),
        CommandLine::Shell("cat <<A >a && cat << 'B' >b\n# 1\nA\n$2\nB\n".into()),
        CommandLine::Shell("echo $((1 << 2))".into()),
    ];
    assert_eq!(commands(&parse(SAMPLE).unwrap()), expected.each_ref());
}

#[test]
fn a_file_with_other_line_ends_or_in_utf16_gives_the_same_recipe() {
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for file in [windows.as_bytes(), &utf16, SAMPLE.replace('\n', "\r").as_bytes()] {
        assert_eq!(commands(&parse(file).unwrap()), commands(&parse(SAMPLE).unwrap()));
    }
    parse(b"# caf\xe9\nFROM a").unwrap();
    assert!(parse(b"FROM a\nRUN caf\xe9").unwrap_err().starts_with("line 2: it is not text in UTF-8"));
}

#[test]
fn only_the_stages_that_the_last_one_needs_are_built() {
    let text =
        "ARG BASE=x\nFROM $BASE AS One\nFROM unused\nFROM one\nCOPY --from=tool /a /b\nCOPY --from=0 /a /b";
    assert_eq!(parse(text).unwrap().bases(), [(Place::Line(2), "given"), (Place::Line(5), "tool")]);
    let first = Recipe::from_dockerfile(text.as_bytes(), &BTreeMap::new(), Some("ONE")).unwrap();
    assert_eq!(first.bases(), [(Place::Line(2), "x")]);
}

#[test]
fn what_cannot_be_built_is_refused_with_its_line() {
    for (text, cause) in [
        ("ONBUILD RUN a", "ONBUILD"),
        ("RUNN a", "RUNN"),
        ("RUN --mount=type=ssh a", "type=ssh"),
        ("RUN --security=insecure a", "--security"),
        ("RUN --network=host a", "--network=host"),
        ("RUN <<EOF\na", "heredoc EOF"),
        ("COPY --parents a b", "--parents"),
        ("COPY --chmod=9 a b", "not a mode"),
        ("COPY --from=3 a b", "no earlier stage"),
        ("COPY a", "a destination"),
        ("ADD git@example.com:a/b.git /b", "git"),
        ("ENV A=b c", "no value"),
        ("FROM --platform=linux/arm64 a", "arm64"),
        ("FROM a:$TAG", "--build-arg"),
    ] {
        let message = parse(format!("FROM a\n\n{text}")).unwrap_err();
        assert!(message.starts_with("line 3: ") && message.contains(cause), "{message}");
    }
    assert!(parse("RUN a").unwrap_err().contains("before the first FROM"));
    assert!(parse("").unwrap_err().contains("no FROM"));
}
