//! The steps that a tenant sends to E2B's template API.

use thawbox_api::Config;
use thawbox_test_support::{Input, reached};

use super::dockerfile::SYNTAX;
use crate::Place;
use crate::e2b::{ApiStep, recipe};
use crate::recipe::Action;

const KINDS: [&str; 8] = ["RUN", "ENV", "env", "ARG", "WORKDIR", "USER", "COPY", "FROM"];

/// Each step becomes one step of a single stage, or is refused by its number.
pub fn api_steps(data: &[u8]) {
    let mut input = Input::new(data);
    let steps = input.several(3, |input| ApiStep {
        kind: input.pick(&KINDS).into(),
        arguments: input
            .several(4, |input| if input.one_in(16) { input.nasty_text() } else { input.text(8, &SYNTAX) }),
        is_forced: input.any(),
        files: input.pick(&[Some("hash".into()), None]),
    });
    let recipe = match recipe("base", input.any(), &steps, &Config::default()) {
        Ok(recipe) => recipe,
        Err(failure) => {
            assert!(matches!(failure.place, Place::Step(number) if (1..=steps.len()).contains(&number)));
            thawbox_test_support::assert_printable(&failure);
            return reached("refused step");
        }
    };
    assert_eq!(recipe.bases(), [(Place::Base, "base")]);
    let own = recipe.stages[0].steps.iter().filter(|step| matches!(step.place, Place::Step(_)));
    assert_eq!(own.clone().count(), steps.len());
    for step in own {
        let Action::Env(variables) = &step.action else { continue };
        for (name, word) in variables {
            // The server itself expands these.
            assert!(!word.has_patterns() && !name.contains(['=', '\0']), "{step:?}");
            if word.expand(&|name| (name == "V").then(|| "value".into())).is_ok() {
                reached("variable of a step");
            }
        }
    }
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(api_steps, 5_000, &["refused step", "variable of a step"]);
}
