// `scripts/test` installs these packages under `target/`, and names that folder in NODE_PATH.
const { configs } = require('@eslint/js')
const globals = require('globals')

module.exports = [
  { ignores: ['target/'] },
  configs.recommended,
  { languageOptions: { globals: globals.node }, rules: { eqeqeq: 'error', 'prefer-const': 'error' } },
  { files: ['server/console/*.js'], languageOptions: { globals: globals.browser } },
]
