-- Sends each body once, and ends the run at the last answer. Arguments: the content type, and the files of the bodies.
local ffi = require("ffi")
ffi.cdef("int getpid(void); int kill(int pid, int signal);")
local SIGINT, FOR_EVER_MS = 2, 1e9
local requests, turn, allowed, answered = {}, 0, 0, 0

function init(args)
  for index = 2, #args do
    local file = assert(io.open(args[index], "rb"))
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = args[1]}, file:read("*a")))
    file:close()
  end
end

function delay()
  allowed = allowed + 1
  return allowed <= #requests and 0 or FOR_EVER_MS
end

-- wrk calls this once more than it sends, to look at a request, so the turns go round.
function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function response()
  answered = answered + 1
  if answered == #requests then
    wrk.thread:stop()
    ffi.C.kill(ffi.C.getpid(), SIGINT) -- nothing else ends the main thread's sleep
  end
end
