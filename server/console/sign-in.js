import { ApiError, signIn } from './api.js'
import { failure, h, show } from './dom.js'

/** @type {(onSignedIn: () => void, problem?: string) => HTMLElement} */
export function signInPage(onSignedIn, problem) {
  const input = h('input', { id: 'key', type: 'password', required: true, autocomplete: 'current-password', placeholder: 'e2b_…' })
  const notice = h('div', {}, problem && failure(problem))
  /** @type {(event: Event) => Promise<void>} */
  const submit = async (event) => {
    event.preventDefault()
    const key = input.value.trim()
    try {
      if (!/^[!-~]+$/.test(key)) throw new ApiError(0, 'A key has no spaces, and only ASCII characters.')
      await signIn(key)
      onSignedIn()
    } catch (error) {
      show(notice, failure(error))
      input.select()
    }
  }
  return h('form', { class: 'card sign-in', submit },
    h('h1', {}, 'Sign in'),
    h('p', { class: 'muted' }, 'Use the key that your SDK has. It stays in this tab until you close it.'),
    h('label', { for: 'key' }, 'API key'),
    input,
    notice,
    h('button', { class: 'primary' }, 'Sign in'))
}
