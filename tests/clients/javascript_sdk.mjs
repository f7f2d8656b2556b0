// E2B's JavaScript SDK, unmodified. `test_javascript_sdk.py` starts the server and sets the variables.
// Starts are slow under emulation, so the tests that leave a sandbox usable share one.

import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { readFile } from 'node:fs/promises'
import http from 'node:http'
import { createRequire } from 'node:module'
import { text } from 'node:stream/consumers'
import { after, test } from 'node:test'
import { setTimeout as pause } from 'node:timers/promises'

// Unlike `import`, `require` looks in NODE_PATH.
const require = createRequire(import.meta.url)
const { ALL_TRAFFIC, CommandExitError, FileNotFoundError, Sandbox, TimeoutError } = require(process.env.SDK)
const WebSocket = require('ws')

const { E2B_API_URL: SERVER, SITE_PORT } = process.env
const TIMEOUT = 1000 * process.env.TIMEOUT
const HOUR = 3_600_000
const patiently = { requestTimeoutMs: TIMEOUT }

async function eventually(what, condition) {
  const deadline = Date.now() + TIMEOUT
  while (!(await condition())) {
    assert(Date.now() < deadline, `gave up waiting until ${what}`)
    await pause(100)
  }
}

const create = (options, template = 'base') =>
  Sandbox.create(template, { timeoutMs: HOUR, ...patiently, ...options })

const output = async (sandbox, command, options) =>
  (await sandbox.commands.run(command, { timeoutMs: TIMEOUT, ...options })).stdout

const start = (sandbox, command, options) =>
  sandbox.commands.run(command, { background: true, timeoutMs: 0, ...options })

async function listed(query) {
  const pages = Sandbox.list({ query, limit: 1 })
  const ids = []
  while (pages.hasNext) ids.push(...(await pages.nextItems()).map((info) => info.sandboxId))
  return ids
}

// Sends a request for `url` to the server, as a wildcard DNS record would. `fetch` cannot set Host.
async function send(url, { method, headers, body } = {}) {
  const { host, pathname, search } = new URL(url)
  const request = http.request(SERVER + pathname + search, { method, headers: { host, ...headers } })
  const [response] = await once(request.end(body), 'response')
  return { status: response.statusCode, body: await text(response) }
}

const sandbox = await create({ metadata: { role: 'shared' }, envs: { COLOR: 'blue' } })
after(() => sandbox.kill())

test('a sandbox is described, listed and connected to', async () => {
  const { state, metadata, cpuCount, memoryMB } = await sandbox.getInfo()
  assert.deepEqual([state, metadata, cpuCount, memoryMB], ['running', { role: 'shared' }, 1, 2048])
  assert.deepEqual(await listed({ metadata }), [sandbox.sandboxId])
  const again = await Sandbox.connect(sandbox.sandboxId)
  assert.equal(await output(again, 'echo $COLOR $USER $PWD'), 'blue user /home/user\n')
})

test('a command has a user, a folder, variables, two outputs and a status', async () => {
  const options = { user: 'root', cwd: '/tmp', envs: { COLOR: 'red' } }
  const outcome = { exitCode: 3, stdout: 'root /tmp red\n', stderr: 'é\n' }
  await assert.rejects(output(sandbox, 'echo $USER $PWD $COLOR; echo é >&2; exit 3', options), outcome)
})

test('a background command outlives its client and takes input', async () => {
  const started = await start(sandbox, 'tr a-z A-Z', { stdin: true })
  await started.disconnect()
  assert((await sandbox.commands.list()).some(({ pid }) => pid === started.pid))
  const attached = await sandbox.commands.connect(started.pid, { timeoutMs: TIMEOUT })
  await sandbox.commands.sendStdin(started.pid, 'quiet\n')
  await sandbox.commands.closeStdin(started.pid)
  assert.equal((await attached.wait()).stdout, 'QUIET\n')
})

test('a command ends when it is killed or times out', async () => {
  const sleeper = await start(sandbox, 'sleep 1000')
  assert(await sleeper.kill())
  await assert.rejects(sleeper.wait(), CommandExitError)
  await assert.rejects(output(sandbox, 'sleep 1001', { timeoutMs: 2000 }), TimeoutError)
  const isGone = async () => (await sandbox.commands.list()).every(({ args }) => !args.includes('sleep 1001'))
  await eventually('it is gone', isGone)
})

test('a terminal takes keys and a new size', async () => {
  const screen = []
  const onData = (bytes) => void screen.push(bytes)
  const terminal = await sandbox.pty.create({ rows: 24, cols: 80, onData, timeoutMs: TIMEOUT })
  await sandbox.pty.resize(terminal.pid, { rows: 31, cols: 101 })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(Buffer.concat(screen).toString(), /31 101\r\n/)
})

test('files are written, read, listed, moved and removed', async () => {
  const { files } = sandbox
  const data = randomBytes(300_000)
  assert.equal((await files.write('made/deep/data', new Blob([data]))).path, '/home/user/made/deep/data')
  await files.write([
    { path: 'made/é 1.txt', data: 'one' },
    { path: 'made/2.txt', data: 'two' },
  ])
  assert(data.equals(await files.read('made/deep/data', { format: 'bytes' })))
  const { type, size, owner } = await files.getInfo('made/deep/data')
  assert.deepEqual([type, size, owner], ['file', data.length, 'user'])
  await files.rename('made/2.txt', 'made/deep/moved')
  assert.equal(await files.read('made/deep/moved'), 'two')
  assert.deepEqual((await files.list('made')).map(({ name }) => name).sort(), ['deep', 'é 1.txt'])
  await files.remove('made')
  await assert.rejects(files.read('made/deep/data'), FileNotFoundError)
})

test('a watch reports changes below its folder', async () => {
  await sandbox.files.makeDir('watched/below')
  const seen = new Set()
  const note = ({ type, name }) => void seen.add(`${type} ${name}`)
  const watch = await sandbox.files.watchDir('watched', note, { recursive: true, timeoutMs: TIMEOUT })
  await output(sandbox, 'echo text >watched/below/note; rm watched/below/note')
  const hasSeenAll = () => ['create', 'write', 'remove'].every((type) => seen.has(`${type} below/note`))
  await eventually('the changes are reported', hasSeenAll)
  await watch.stop()
})

test('a signed URL needs no key and opens only its file', async () => {
  const headers = { 'content-type': 'application/octet-stream' }
  const upload = await send(await sandbox.uploadUrl('signed'), { method: 'POST', headers, body: 'by url' })
  assert.equal(upload.status, 200)
  const url = await sandbox.downloadUrl('signed', { useSignatureExpiration: 3600 })
  assert.deepEqual(await send(url), { status: 200, body: 'by url' })
  assert.equal((await send(url.replace('path=signed', 'path=.profile'))).status, 401)
})

test('a guest port is reached by HTTP and WebSocket', async () => {
  await sandbox.files.write('serve.py', await readFile(new URL('guest_server.py', import.meta.url), 'utf8'))
  const server = await start(sandbox, 'python3 -S serve.py')
  await eventually('it listens', () => server.stdout.includes('listening'))
  const host = sandbox.getHost(8000)
  assert.deepEqual(await send(`http://${host}/a?b=c`), { status: 200, body: '/a?b=c' })

  const websocket = new WebSocket(SERVER.replace('http', 'ws'), { headers: { host } })
  await once(websocket, 'open')
  websocket.send('there and back')
  assert.equal(String((await once(websocket, 'message'))[0]), 'there and back')
  websocket.close()
  await once(websocket, 'close')
  await server.kill()
})

test('metrics describe the machine', async () => {
  await eventually('there is a sample', async () => (await sandbox.getMetrics()).length)
  const { cpuCount, memUsed, memTotal } = (await sandbox.getMetrics()).at(-1)
  assert(cpuCount === 1 && 0 < memUsed && memUsed < memTotal)
})

test('network rules narrow the ceiling and never widen it', async () => {
  const urls = ['one', 'two', 'three'].map((name) => `http://${name}.test:${SITE_PORT}/${name}`)
  const reached = async () => (await output(sandbox, `curl -s ${urls.join(' ')}; true`)).match(/\w+/g)
  const only = (name) => ({ allowOut: [name], denyOut: [ALL_TRAFFIC] })
  assert.deepEqual(await reached(), ['one', 'two'])
  await sandbox.updateNetwork(only('two.test'))
  await assert.rejects(create({ network: only('three.test') }), /403.*three\.test/)
  assert.deepEqual(await reached(), ['two'])
})

test('what is not supported is refused by name', async () => {
  await assert.rejects(create({ mcp: { duckduckgo: {} } }), /(400|501).*mcp/i)
  await assert.rejects(create({ volumeMounts: { '/data': 'reports' } }), /volume .*reports.* was not found/)
})

test('a pause, a snapshot and a fork keep files and processes, and a timeout ends a sandbox', async () => {
  const original = await create()
  await output(original, 'echo kept | tee note /dev/shm/note')
  const sleeper = await start(original, 'sleep 10000')
  await sleeper.disconnect()

  assert(await original.pause())
  assert.deepEqual(await listed({ state: ['paused'] }), [original.sandboxId])
  await original.connect({ timeoutMs: HOUR })
  const { snapshotId } = await original.createSnapshot()
  const [fork] = await original.fork({ timeoutMs: HOUR })
  const restored = await create({}, snapshotId)
  for (const copy of [original, fork, restored]) {
    assert.equal(await output(copy, `cat note /dev/shm/note; kill -0 ${sleeper.pid}`), 'kept\nkept\n')
  }

  await Promise.all([original.kill(), fork.kill(), restored.setTimeout(1000)])
  await eventually('only the shared one is left', async () => `${await listed()}` === sandbox.sandboxId)
  assert(!(await restored.isRunning()))
  assert(await Sandbox.deleteSnapshot(snapshotId))
})
