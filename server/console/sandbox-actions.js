// Pause, resume, fork and remove.

import { change } from './api.js'
import { h, messageOf, toast } from './dom.js'

/** The ids of the sandboxes with an action under way. */
export const busy = new Set()

/** @type {(id: string) => Promise<boolean>} */
function confirmRemoval(id) {
  /** @type {HTMLDialogElement} */
  const dialog = h('dialog', { 'aria-labelledby': 'question' },
    h('h2', { id: 'question' }, `Remove ${id}?`),
    h('p', { class: 'muted' }, 'Its processes and its disk are gone for good. Volumes and S3 mounts keep their files.'),
    h('div', { class: 'actions' },
      h('button', { click: () => dialog.close() }, 'Cancel'),
      h('button', { class: 'danger solid', click: () => dialog.close('remove') }, 'Remove')))
  document.body.append(dialog)
  dialog.showModal()
  return new Promise((resolve) => dialog.addEventListener('close', () => {
    dialog.remove()
    resolve(dialog.returnValue === 'remove')
  }))
}

/** @type {Record<string, (id: string) => Promise<unknown>>} */
const ACTIONS = {
  Pause: (id) => change('POST', `sandboxes/${id}/pause`, {}),
  Resume: (id) => change('POST', `sandboxes/${id}/connect`, {}),
  Fork: async (id) => {
    const [{ sandbox, error }] = await change('POST', `sandboxes/${id}/fork`, {})
    if (error) throw new Error(error.message)
    toast('note', 'Forked as ', h('a', { href: `#/sandboxes/${sandbox.sandboxID}` }, sandbox.sandboxID))
  },
  Remove: async (id) => {
    await change('DELETE', `sandboxes/${id}`)
    toast('note', `Removed ${id}`)
    if (location.hash.includes(id)) location.hash = '#/sandboxes'
  },
}

/**
 * `onChange` is called when an action begins, and when it has ended.
 * @type {(sandbox: import('./api.js').Sandbox, onChange: () => void) => HTMLElement}
 */
export function actionButtons({ sandboxID: id, state }, onChange) {
  /** @type {(name: string) => Promise<void>} */
  const act = async (name) => {
    if (busy.has(id) || (name === 'Remove' && !(await confirmRemoval(id)))) return
    busy.add(id)
    onChange()
    await ACTIONS[name](id).catch((error) => toast('failure', `${name} failed for ${id}: ${messageOf(error)}`))
    busy.delete(id)
    onChange()
  }
  const names = [state === 'paused' ? 'Resume' : 'Pause', 'Fork', 'Remove']
  return h('div', { class: 'actions' }, ...names.map((name, index) => h('button', {
    class: name === 'Remove' && 'danger',
    'data-key': `${id}-${index}`,
    'aria-label': `${name} ${id}`,
    // A button that is disabled would lose the focus.
    'aria-disabled': busy.has(id) && 'true',
    click: () => act(name),
  }, name)))
}
